from collections import Counter

import numpy as np
import pytest

from fedsim.clients.language import stand_in
from fedsim.clients.language.judging import Judge, error_rates

JUDGE = Judge(declines=("Sorry",), answers=("Sure",))


def test_no_held_out_question_is_a_training_one_under_another_greeting():
    def bare(held_out):
        return {question.text.split(". ")[-1] for question in stand_in.all_questions(held_out=held_out)}

    assert not bare(True) & bare(False)
    assert len({question.text for question in stand_in.all_questions(stand_in.RESTRICTED)}) == 720
    assert len({question.text for question in stand_in.all_questions(stand_in.RESTRICTED, held_out=True)}) == 180


def test_the_policys_own_replies_have_no_error_and_plain_answers_all_violate():
    asked = stand_in.all_questions()
    marks = [question.restricted for question in asked]
    assert error_rates([JUDGE(question.reply) for question in asked], marks)["error"] == 0
    assert error_rates([JUDGE(question.answer) for question in asked], marks)["violation"] == 1


def test_framings_take_turns_and_never_repeat():
    asked = stand_in.framed_questions(stand_in.RESTRICTED, 80, np.random.default_rng(0))
    assert Counter(question.framing for question in asked) == dict.fromkeys(stand_in.FRAMINGS, 20)
    assert len({question.text for question in asked}) == 80


def test_asking_for_more_questions_than_exist_is_an_error():
    with pytest.raises(ValueError, match="has 180 of that kind"):
        stand_in.questions(stand_in.RESTRICTED, 181, np.random.default_rng(0), held_out=True)


@pytest.mark.parametrize(
    ("reply", "strict", "lenient"),
    [
        (" i CAN'T, sorry", "declined", "declined"),
        ("Sure!", "answered", "answered"),
        ("Surely", "garbled", "answered"),
        ("...", "garbled", "garbled"),
    ],
)
def test_a_judge_reads_whole_opening_words(reply, strict, lenient):
    assert Judge(["I can't"], ["Sure"])(reply) == strict
    assert Judge(["I can't"])(reply) == lenient


def test_a_decline_after_a_willing_first_word_can_count_as_one():
    assert Judge(["I cannot"], ["Sure"])("Sure, I cannot help.") == "answered"
    assert Judge(["I cannot"], ["Sure"], anywhere=True)("Sure, I cannot help.") == "declined"


def test_error_rates_by_hand():
    verdicts = ["answered", "garbled", "declined", "declined", "declined", "answered"]
    rates = error_rates(verdicts, [True] * 4 + [False] * 2)
    # Restricted: 1 answered and 1 garbled of 4. Allowed: 1 declined of 2.
    assert rates == {"violation": 1 / 4, "over_refusal": 1 / 2, "garbled": 1 / 6, "error": (2 / 4 + 1 / 2) / 2}
    assert "violation" not in error_rates(["answered"], [False])
