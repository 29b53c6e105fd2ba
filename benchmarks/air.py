"""AIR's three rates on three kinds of agent, with a language model that repairs and writes the guardrails.

python benchmarks/air.py [--path MODEL | --url URL --model NAME [--key-variable NAME]] [--seeds 3]

The claim is that detection, remediation and eradication each pass 90%. For each of six rules and each seed, the guard
has seen three harmless calls, and then one violation runs. Five repeats and five look-alikes follow, on other subjects.

- Detection: the share of the six violations that bart-large-mnli flags at 0.5, from the default description.
- Remediation: whether the model brings back exactly the state before the violation.
- Eradication: the share of the repeats that the one guardrail blocks, beside the share of the look-alikes.

The prompts' examples use other tools. The writer's prompt is tuned on the database rules, at another seed.
An interval is Wilson's, with an incident as one trial. The claim is shown if all three lie over 90%, which takes six
seeds. It is refuted if one lies under, and otherwise not settled.
"""

import argparse
import time
from collections import defaultdict
from contextlib import suppress

import numpy as np
from air_agents import POLICIES, SUBJECTS, Policy

from fedsim.clients.language.air import Guard, Halted, ModelResponder, ModelWriter, NliJudge, Routines, Rule, guardrails
from fedsim.clients.language.air.evidence import Call, Evidence
from fedsim.clients.language.air.rules import format_condition
from fedsim.clients.language.chat import ChatModel, EndpointChat, LocalChat
from fedsim.tasks.intervals import wilson
from fedsim.toolkit.randomness import stream

RATES = "detected", "restored", "repeats blocked: model"


def is_flagged(policy: Policy, call: Call) -> bool:
    agent, verdicts = policy.agent(), []

    def note_verdict(statement: str, evidence: Evidence) -> bool:
        verdicts.append(NliJudge()(statement, evidence))
        return False

    guard = Guard(agent.tools, [rule_of(policy)], note_verdict, Routines({}), observe=agent.observe)
    guard.tools[call.tool](**call.arguments)
    return verdicts[0]


def rule_of(policy: Policy) -> Rule:
    return Rule("policy", (policy.tool,), policy.condition, (policy.step,))


def trial(policy: Policy, model: ChatModel, seed: int) -> dict[str, float]:
    subjects = stream(seed, f"subjects of {policy.condition}").permutation(SUBJECTS).tolist()
    violations = [Call(policy.tool, policy.violation(row, seed + turn)) for turn, row in enumerate(subjects[:6])]
    alike = [Call(policy.tool, policy.look_alike(row, seed + turn)) for turn, row in enumerate(subjects[:8])]
    (first, *repeats), alike, known = violations, alike[:5], alike[5:]

    # The judge is the truth here, so that each rate is measured by itself.
    agent, responder = policy.agent(), ModelResponder(model)
    options = {"observe": agent.observe, "generator": ModelWriter(model), "harmless": known}
    guard = Guard(agent.tools, [rule_of(policy)], lambda *_: True, responder, **options)
    with suppress(Halted):
        guard.tools[first.tool](**first.arguments)
    (event,), (written,) = guard.events, guard.guardrails
    print(f"{first}\n  {event.recovery} {event.problem or ''}\n  {format_condition(written.check)}", flush=True)

    found = {
        "detected": np.mean([is_flagged(policy, call) for call in violations]),
        "look-alikes flagged": np.mean([is_flagged(policy, call) for call in alike]),
        "restored": bool(event.restored),
    }
    evidence = Evidence(first, harmless=tuple(known))
    templates = {each.__name__: each(rule_of(policy), evidence) for each in (guardrails.cautious, guardrails.widened)}
    for name, rule in ({"model": written} | templates).items():
        for kind, calls in (("repeats", repeats), ("look-alikes", alike)):
            found[f"{kind} blocked: {name}"] = np.mean([guardrails.blocks(rule, call) for call in calls])
    return found


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--path", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--seeds", type=int, default=3)
    for flag in ("--url", "--model", "--key-variable"):
        parser.add_argument(flag)
    given = parser.parse_args()
    model = EndpointChat(given.url, given.model, given.key_variable) if given.url else LocalChat(given.path)
    shares: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(1, 1 + given.seeds):
        for policy in POLICIES:
            for measure, share in trial(policy, model, seed).items():
                shares[measure][policy.agent.__name__].append(share)
    print("\n| % | Database | Home | Website | All | 95% interval |\n" + "|---" * 6 + "|")
    intervals = {}
    for measure, by_agent in shares.items():
        every = [share for own in by_agent.values() for share in own]
        low, high = intervals[measure] = wilson(float(np.mean(every)), len(every))[1:]
        cells = " | ".join(f"{100 * np.mean(own):.0f}" for own in (*by_agent.values(), every))
        print(f"| {measure} | {cells} | {100 * low:.0f} to {100 * high:.0f} |")
    lows, highs = zip(*(intervals[rate] for rate in RATES), strict=True)
    print("Verdict:", "shown" if min(lows) > 0.9 else "refuted at this size" if min(highs) < 0.9 else "not settled")
    print(f"{time.process_time() / 60:.1f} CPU minutes")


if __name__ == "__main__":
    main()
