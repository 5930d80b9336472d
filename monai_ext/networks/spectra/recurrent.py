"""The recurrent classifier of spectra."""

import torch
from torch import nn

__all__ = ["SpectrumLSTM"]

MERGE_MODES = ("average", "sum", "concat")


class SpectrumLSTM(nn.Module):
    """The BiLSTM of Table 2.7 in the thesis, with the variants of Table 2.6 as arguments.

    From "Deep Learning Techniques for Multi-Dimensional Medical Image Analysis", section 2.3.2. As in the thesis, a
    spectrum is a sequence of length 1, so the LSTM layers act as gated dense layers. At 27,286 bins, the network has
    the thesis's 3,050,502 parameters plus 1,600, because PyTorch's gates have two biases.

    The preset ``bilstm`` departs from the thesis in these ways:

    - It does not give the L1 weight, which is 1e-4 here. There is no dropout, as for its lung data.
    - Training takes 2,000 steps with a warmup and a linear decay, not up to 100 epochs at a constant rate.
    - The preprocessing and the sampling are the bundle's; see `IsotopeNet`.

    The input is (B, 1, length), and the output logits (B, out_channels).

    Args:
        length: the number of bins in a spectrum.
        out_channels: the number of classes.
        dense: the width of the dense layer before the LSTM layers, or None to omit it.
        hidden: the hidden size of each LSTM layer.
        layers: the number of LSTM layers.
        bidirectional: whether the LSTM layers are bidirectional.
        merge: how the two directions are combined: ``average``, ``sum`` or ``concat``.
        batch_norm: whether to apply batch normalization to the first LSTM layer's input.
        dropout: the dropout probability of the input bins.
        l1: the weight of the dense layer's L1 norm in `penalty`.
    """

    def __init__(
        self,
        length: int,
        out_channels: int = 2,
        dense: int | None = 100,
        hidden: int = 100,
        layers: int = 2,
        bidirectional: bool = True,
        merge: str = "average",
        batch_norm: bool = False,
        dropout: float = 0.0,
        l1: float = 1e-4,
    ) -> None:
        super().__init__()
        if merge not in MERGE_MODES or min(length, out_channels, hidden, layers) < 1:
            raise ValueError(
                f"merge must be one of {MERGE_MODES} and all sizes positive, got {merge!r} and {layers} layers"
            )
        self.l1, self.merge = l1 if dense else 0.0, merge if bidirectional else "concat"
        self.least_batch = 128  # for `SpectraInferer`: amortizes loading the first layer's weights
        self.dropout = nn.Dropout(float(dropout))
        self.dense = nn.Linear(length, dense) if dense else nn.Identity()
        self.norm = nn.BatchNorm1d(dense or length) if batch_norm else nn.Identity()
        width = hidden * (2 if bidirectional and merge == "concat" else 1)
        sizes = [dense or length, *[width] * (layers - 1)]
        self.layers = nn.ModuleList(nn.LSTM(size, hidden, bidirectional=bidirectional) for size in sizes)
        self.classifier = nn.Linear(width, out_channels)
        for name, weight in self.named_parameters():
            if weight.ndim > 1 and "weight_hh" not in name:  # the recurrent weights multiply a zero state
                nn.init.kaiming_normal_(weight, nonlinearity="relu")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.dense(self.dropout(x.flatten(1))))[None]
        for layer in self.layers:
            x = layer(x)[0]
            if self.merge != "concat":
                forwards, backwards = x.chunk(2, -1)
                x = (forwards + backwards) * (0.5 if self.merge == "average" else 1.0)
        return self.classifier(x[0])

    def penalty(self) -> torch.Tensor | float:
        """Return the L1 regularization term to add to the loss."""
        return self.l1 * sum(weight.abs().sum() for weight in self.dense.parameters() if weight.ndim > 1)
