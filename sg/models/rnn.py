"""A recurrent network over tokens, over rows of features, or over an image's rows."""

from collections.abc import Sequence

from einops.layers.torch import Rearrange
from torch import nn

from sg.data.checks import require_integer
from sg.errors import UsageError, unknown
from sg.models.staged import MAX_DEPTH, require_room, require_sizes
from sg.recurrent import Recurrent

CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}


class RNN(Recurrent):
    """Tokens are read out at every step. Other inputs are at their last, unless `every_step` says so."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        cell: str = "lstm",
        width: int = 64,
        layers: int = 1,
        embedding: int = 32,
        every_step: bool | None = None,
    ) -> None:
        require_sizes(width=width, embedding=embedding, num_outputs=num_outputs)
        require_integer("model.layers", layers, 1, MAX_DEPTH)
        if cell not in CELLS:
            raise unknown("cell", str(cell), CELLS)
        require_room(8 * layers * width**2 + (embedding + width) * num_outputs + 4 * width * embedding)
        encoder: nn.Module
        match tuple(input_shape):
            case (_,):
                encoder, features, time_axis = nn.Embedding(num_outputs, embedding), embedding, 1
            case (_, features):
                encoder, time_axis = nn.Identity(), 1
            case (channels, _, columns):
                encoder = Rearrange("batch channel row column -> batch row (channel column)")
                features, time_axis = channels * columns, 2
            case other:
                raise UsageError(f"model=rnn needs tokens, (steps, features) or images, not shape {other}.")
        super().__init__(
            CELLS[cell](features, width, layers, batch_first=True),
            nn.Linear(width, num_outputs),
            encoder,
            every_step=len(input_shape) == 1 if every_step is None else every_step,
            time_axis=time_axis,
        )
