"""A real model, tuned on real data by the real command, and judged by peft alone."""

import json

import pytest
import torch

from support.examples import Example

pytestmark = [pytest.mark.slow, pytest.mark.full]

MODEL, PROBLEMS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40


@torch.no_grad()
def answer_loss(model, tokenizer, problems):
    """Nats for each token of the answers, with their end of turn."""
    total = count = 0
    for problem in problems:
        question = [{"role": "user", "content": problem["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        asked, answer = (tokenizer.encode(text) for text in (prompt, problem["answer"] + "<|im_end|>"))
        logits = model(input_ids=torch.tensor([asked + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum"))
        count += len(answer)
    return total / count


@pytest.mark.timeout(3600)
def test_lora_lowers_the_loss_on_the_answers_of_the_test_set(shared_data, tmp_path, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr("support.runs.PATIENCE", 3000)
    example = Example(
        "gemma-lora",
        tmp_path,
        f"model.pretrained={MODEL}",
        f"data.train={shared_data / 'gsm8k-train.jsonl'}",
        "data.instructions={fields: {prompt: question, completion: answer}}",
        "data.validation=null",
        "eval=null",
        "optimizer.lr=1e-3",
        "train={steps: 24, batch: 4}",
    )
    final = example.finish("gsm8k").path / "final"

    lines = (shared_data / "gsm8k-test.jsonl").read_text().splitlines()
    problems, tokenizer = (
        [json.loads(line) for line in lines[:PROBLEMS]],
        AutoTokenizer.from_pretrained(MODEL),
    )
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = answer_loss(base, tokenizer, problems)
    after = answer_loss(PeftModel.from_pretrained(base, final), tokenizer, problems)
    print(f"Answer loss on {PROBLEMS} test problems: {before:.3f} before, {after:.3f} after")
    assert after < 0.9 * before
