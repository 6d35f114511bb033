import pytest

from tests.support.tiny_models import text_batch, transformers

pytest.importorskip("accelerate")


def rows(count):
    batch = text_batch(padded=True)
    return [
        {key: value[row % 2].roll(row // 2).cpu() for key, value in batch.items()}
        for row in range(count)
    ]


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 1,
        "use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "bf16": False,
    }  # fmt: skip
    return kind(str(folder), **defaults | options)


def trainer_of(model, folder, count=6, **options):
    data = rows(count)
    return transformers.Trainer(model, arguments(folder, **options), None, data, data)
