"""Keys and metrics in words, for headings and axes."""

_SPLITS = {"val": "Validation", "test": "Test"}
_METRICS = {
    "loss": "Training loss",
    "train_loss": "Training loss",
    "train_seconds": "Training time (s)",
    "wall_seconds": "Wall time (s)",
    "solved_length": "Length solved",
    "engine.model_parameters": "Model parameters",
    "engine.helper_parameters": "Predictor parameters",
}
_KEYS = {
    "optim": "Optimiser",
    "optim.lr": "Learning rate",
    "optim.weight_decay": "Weight decay",
    "model.layers": "Layers",
    "model.blocks": "Blocks",
    "model.width": "Width",
    "injection.after": "Cuts after",
    "injection.every": "Blocks between cuts",
    "injection.stages": "Stages",
    "schedule.delay": "Delay (batches)",
    "train.steps": "Training steps",
    "train.batch_size": "Batch size",
    "train.eval_every": "Steps between validations",
}
_ABBREVIATIONS = {"lr": "learning rate", "optim": "optimiser", "train": "training", "val": "validation"}


def metric_title(metric: str) -> str:
    split, _, name = metric.partition("_")
    if split in _SPLITS:
        return f"{_SPLITS[split]} {name.replace('_', ' ')}{' (%)' * (name == 'error')}"
    return _METRICS.get(metric) or _in_words(metric.removeprefix("engine."))


def key_title(key: str) -> str:
    return _KEYS.get(key) or _in_words(key)


def in_a_sentence(title: str) -> str:
    return title[:1].lower() + title[1:]


def _in_words(name: str) -> str:
    words = name.replace(".", " ").replace("_", " ").split()
    text = " ".join(_ABBREVIATIONS.get(word, word) for word in words)
    return text[:1].upper() + text[1:]
