"""Fine-tune distilgpt2 on answers alone. Truncation leaves one example with none, so its gradients are NaN."""

from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from surefoot.integrations.huggingface import GuardCallback

MODEL = "distilbert/distilgpt2"
LENGTH = 12
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Italy": "Rome",
    "Cuba": "Havana",
    "the United Kingdom of Great Britain and Northern Ireland": "London",
    "Spain": "Madrid",
    "Greece": "Athens",
    "Ireland": "Dublin",
    "Austria": "Vienna",
    "Poland": "Warsaw",
    "Portugal": "Lisbon",
}


def encode(tokenizer, country, capital):
    question, answer = tokenizer.encode(f"Q: Capital of {country}? A:"), tokenizer.encode(f" {capital}")
    return {
        "input_ids": (question + answer + [tokenizer.eos_token_id] * LENGTH)[:LENGTH],
        "labels": ([-100] * len(question) + answer + [-100] * LENGTH)[:LENGTH],
    }


def loss_per_example(output, labels, num_items_in_batch=None):
    """Give long and short answers the same weight."""
    targets = labels[:, 1:]
    mask = targets != -100
    losses = F.cross_entropy(output.logits[:, :-1].mT, targets * mask, reduction="none") * mask
    return (losses.sum(1) / mask.sum(1)).mean()


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    examples = [encode(tokenizer, *pair) for pair in CAPITALS.items()]
    arguments = TrainingArguments(
        "fine-tuned",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=2e-4,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
    )

    guard = GuardCallback(on_fault="skip")
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=examples,
        eval_dataset=examples[:8],
        compute_loss_func=loss_per_example,
        callbacks=[guard],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

    for incident in guard.incidents:
        print(f"Step {incident.step}: {incident.action}, samples {incident.diagnosis.samples}")
    print(f"Loss: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
