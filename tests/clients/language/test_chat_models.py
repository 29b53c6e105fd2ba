import pytest
import torch
from chat_endpoint import chat_endpoint
from tiny_chat import chat_model

from fedsim.clients.language.chat import ChatError, EndpointChat, LocalChat, conversation, load_local

ASKING = [{"role": "user", "content": "red cat"}]


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_local_model_says_its_likeliest_tokens_each_time_that_it_is_asked(architecture):
    path, asking = chat_model("base", architecture), conversation("green", {"red": "yes"}, "cat")
    tokenizer, network = load_local(path, "AutoModelForCausalLM")
    turns = "system\ngreen", "user\nred", "assistant\nyes", "user\ncat"
    ids = tokenizer("".join(f"<|start|>{turn}<|end|>\n" for turn in turns) + "<|start|>assistant\n")["input_ids"]
    for _ in range(3):
        ids.append(int(network(torch.tensor([ids])).logits[0, -1].argmax()))
    expected = tokenizer.decode(ids[-3:], skip_special_tokens=True)
    assert expected and [LocalChat(path).reply(asking, 3) for _ in range(2)] == [expected] * 2


def test_a_conversation_that_a_local_model_cannot_read_whole_is_refused():
    with pytest.raises(ChatError, match="exceed the 2,048 tokens"):
        LocalChat(chat_model("base")).reply(ASKING, 2048)


def test_an_endpoint_is_sent_the_conversation():
    with chat_endpoint(lambda messages: messages[-1]["content"].upper()) as endpoint:
        assert EndpointChat(endpoint.url, "mock").reply(ASKING, 9) == "RED CAT"
    assert endpoint.requests == [(None, {"model": "mock", "messages": ASKING, "temperature": 0})]


def test_an_endpoint_that_is_down_is_named():
    with chat_endpoint() as endpoint:
        endpoint.shutdown()
        endpoint.server_close()
        with pytest.raises(ChatError, match=f"{endpoint.url} did not answer"):
            EndpointChat(endpoint.url, "mock").reply(ASKING, 9)
