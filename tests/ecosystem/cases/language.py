"""Subclasses of Hugging Face's Trainer: TRL's and sentence-transformers'."""

from functools import partial

import datasets
import peft
import sentence_transformers as st
import tokenizers
import transformers
import trl
from sentence_transformers.sentence_transformer import losses, modules

from tests.ecosystem.data import WORDS, counting
from tests.ecosystem.rig import Case

BATCH = 8
_TIMES = ("runtime", "per_second", "time")
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def tokenizer():
    vocabulary = ["<pad>", "</s>", "<unk>", *(f"w{index}" for index in range(WORDS))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def llama(watch):
    """Loaded from a folder, where the trainers that need a reference model look for it."""
    tokens = {"vocab_size": WORDS + 3, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(num_key_value_heads=2, **_SIZES, **tokens)
    transformers.LlamaForCausalLM(config).save_pretrained(watch.folder / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(watch.folder / "base")


def arguments(watch, steps, **more):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    sizes = {"max_steps": steps, "per_device_train_batch_size": BATCH, "logging_steps": 1, "learning_rate": 1e-3}
    return {"output_dir": str(watch.folder / "trainer"), **quiet, **sizes, **more}


def train(watch, trainer):
    watch.follow(trainer.model)
    for callback in watch.for_trainer():
        trainer.add_callback(callback)
    trainer.train()
    return [{key: x for key, x in row.items() if not key.endswith(_TIMES)} for row in trainer.state.log_history]


def with_trl(watch, trainer_class, args, rows, has_lora, **more):
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if has_lora else None
    data = datasets.Dataset.from_list(rows)
    trainer = trainer_class(
        llama(watch), args=args, train_dataset=data, processing_class=tokenizer(), peft_config=lora, **more
    )
    return train(watch, trainer)


def sft(watch, steps, has_lora):
    rows = [{"prompt": x["prompt"], "completion": x["right"]} for x in counting(2 * BATCH * steps)]
    args = trl.SFTConfig(**arguments(watch, steps, gradient_accumulation_steps=2))
    return with_trl(watch, trl.SFTTrainer, args, rows, has_lora)


def dpo(watch, steps, has_lora):
    rows = [{"prompt": x["prompt"], "chosen": x["right"], "rejected": x["wrong"]} for x in counting(BATCH * steps)]
    return with_trl(watch, trl.DPOTrainer, trl.DPOConfig(**arguments(watch, steps)), rows, has_lora)


def grpo(watch, steps, has_lora):
    def even_words(completions, **_):
        calls.append(len(completions))  # a judge may be paid by the call
        return [sum(word[-1] in "02468" for word in text.split()) / 4 for text in completions]

    calls, rows = [], [{"prompt": x["prompt"]} for x in counting(BATCH * steps)]
    args = trl.GRPOConfig(**arguments(watch, steps, num_generations=4, max_completion_length=4))
    return with_trl(watch, trl.GRPOTrainer, args, rows, has_lora, reward_funcs=even_words), calls


def embeddings(watch, steps, loss):
    folder = watch.folder / "base"
    transformers.BertModel(transformers.BertConfig(vocab_size=WORDS + 3, **_SIZES)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    encoder = modules.Transformer(str(folder), max_seq_length=16)
    model = st.SentenceTransformer(modules=[encoder, modules.Pooling(_SIZES["hidden_size"])], device="cpu")
    rows = [{"anchor": x["prompt"], "positive": x["right"]} for x in counting(BATCH * steps)]
    args = st.SentenceTransformerTrainingArguments(**arguments(watch, steps))
    return train(watch, st.SentenceTransformerTrainer(model, args, datasets.Dataset.from_list(rows), loss=loss(model)))


CASES = [
    Case("trl sft", partial(sft, has_lora=False)),
    Case("trl sft lora", partial(sft, has_lora=True)),
    Case("trl dpo", partial(dpo, has_lora=False)),
    Case("trl dpo lora", partial(dpo, has_lora=True)),
    Case("trl grpo", partial(grpo, has_lora=False)),
    Case("trl grpo lora", partial(grpo, has_lora=True)),
    Case("sentence-transformers", partial(embeddings, loss=losses.MultipleNegativesRankingLoss)),
    Case(
        "sentence-transformers cached",
        partial(embeddings, loss=partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=4)),
    ),
]
