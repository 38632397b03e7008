"""TRL's GRPOTrainer on a tiny model."""

import datasets
import tokenizers
import transformers
import trl

from models import make_model


def make_trainer(folder, steps=3, settings=None, **options):
    words = ["<end>", *map(str, range(60))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    make_model("dense").save_pretrained(folder / "start")
    return trl.GRPOTrainer(
        str(folder / "start"),
        reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
        args=trl.GRPOConfig(
            folder / "out",
            max_steps=steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=6,
            learning_rate=1e-4,
            logging_steps=1,
            save_steps=2,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
            **settings or {},
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["1 2", "3 4", "5 6", "7 8"]}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
        ),
        **options,
    )
