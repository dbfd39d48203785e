"""The answer to a VNN-LIB property."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Answer = Literal["unsat", "sat", "timeout", "unknown"]


@dataclass(frozen=True)
class VnnlibResult:
    """What `verify_vnnlib` found. `str` gives the text of a VNN-COMP result file.

    Attributes:
        answer: "unsat" is a proof, in exact arithmetic, that no allowed input is unsafe. "sat"
            comes with one that is. Otherwise it is "timeout" if the time ran out, or "unknown".
        witness: For "sat", the unsafe input, flat: entry i is X_i. Otherwise None.
        outputs: The real model's outputs there, which are onnxruntime's for an ONNX file.
        margin: A lower bound on how far the outputs stay from the unsafe set. It is above 0 for
            "unsat", and minus infinity for "sat" or where nothing was bounded.
        seconds: The time taken, with that for reading the files.
        obstacle: What in the network ruled a proof out, if anything did.
    """

    answer: Answer
    witness: Tensor | None
    outputs: Tensor | None
    margin: float
    seconds: float
    obstacle: str | None = None

    def __str__(self) -> str:
        if self.witness is None or self.outputs is None:
            return self.answer
        pairs = [
            f"({letter}_{place} {value!r})"
            for letter, values in (("X", self.witness), ("Y", self.outputs))
            for place, value in enumerate(values.tolist())
        ]
        return "{}\n({})".format(self.answer, "\n ".join(pairs))

    def __repr__(self) -> str:
        return f"VnnlibResult({self.answer}, in {self.seconds:.3g} s)"
