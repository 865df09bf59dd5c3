"""Small models of `transformers` in two stages, beside a plain loop on the same model."""

from itertools import cycle, islice
from typing import Any

import torch

from sg import methods
from sg.benchmark.workload import EngineTrainer, Trainer, Workload
from sg.engine import Engine
from sg.engine.executors import Serial
from sg.losses import default_loss
from sg.randomness import seeded

VOCABULARY, POSITIONS, CLASSES = 384, 64, 10
_SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_TEXT = {"vocab_size": VOCABULARY, "use_cache": False}
_IMAGES = {"image_size": 32, "patch_size": 4}
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", "model.layers.1", _TEXT),
    "bert": ("BertForSequenceClassification", "bert.encoder.layer.1", _TEXT | {"num_labels": CLASSES}),
    "vit": ("ViTForImageClassification", "vit.layers.1", _IMAGES | {"num_labels": CLASSES}),
}


def hugging_face_contenders(name: str, workload: Workload, compiled: bool = False) -> dict[str, Trainer]:
    import transformers

    (kind, cut, settings), rows, device = MODELS[name], workload.batch_size, workload.device
    x = torch.rand(8, rows, 3, 32, 32) if name == "vit" else torch.randint(VOCABULARY, (8, rows, POSITIONS))
    y = x.roll(-1, 2) if name == "llama" else torch.randint(CLASSES, (8, rows))
    batches = list(zip(x.to(device), y.to(device), strict=True))

    def build(compiles: bool) -> Any:
        architecture = getattr(transformers, kind)
        with seeded("benchmark"):
            model = architecture(architecture.config_class(**_SIZES, **settings)).to(device)
        for block in model.get_submodule(cut.rpartition(".")[0]) if compiles else ():
            block.compile()
        return model

    def engine(method: methods.Method, compiles: bool = False, **options: Any) -> Trainer:
        return EngineTrainer(
            Engine(build(compiles), [cut], example=batches[0], method=method, **options), cycle(batches)
        )

    def plain_loop(compiles: bool = False) -> Trainer:
        model = build(compiles)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

        def train(steps: int) -> None:
            for inputs, labels in islice(cycle(batches), steps):
                optimizer.zero_grad()
                default_loss(model(inputs), labels).backward()
                optimizer.step()

        return train

    found = {"plain loop": plain_loop(), "Backprop": engine(methods.Backprop())}
    if compiled:
        return found | {
            "plain loop, compiled blocks": plain_loop(compiles=True),
            "Backprop, compiled blocks": engine(methods.Backprop(), compiles=True),
        }
    return found | {
        "Backprop, no graphs": engine(methods.Backprop(), executor=Serial(graphs=False)),
        "DNI": engine(methods.DNI()),
    }
