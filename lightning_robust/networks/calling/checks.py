"""What a network's labels and outputs must look like, and when an output is right."""

from torch import Tensor

from lightning_robust.threat.specification import KeepsLabel, NeverClass, Specification


def check_labels(y: Tensor) -> None:
    """Refuse labels that are not one class index per example."""
    if not isinstance(y, Tensor):
        raise TypeError(f"labels must be a tensor of class indices, not a {type(y).__name__}.")
    if y.ndim != 1:
        raise ValueError(
            f"labels must be class indices of shape (N,), but have shape {tuple(y.shape)}. "
            "Use y.argmax(1) for one-hot labels, or y.squeeze(1) for a column."
        )
    if y.is_floating_point() and not (y.isfinite() & (y == y.round())).all():
        raise ValueError("labels must be class indices 0…C−1, but some are fractions or NaN.")
    if (y < 0).any():
        raise ValueError(
            f"labels must be class indices 0…C−1, but the lowest is {int(y.min())}. "
            "Turn ±1 labels into 0 and 1 with (y > 0).long()."
        )


def check_logits(logits: Tensor, y: Tensor) -> None:
    """Refuse outputs that are not one score per class and example, and labels beyond them."""
    check_labels(y)
    fix = "Wrap the network, or give the callback forward=lambda module, x, batch: ..."
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        found = f"{logits.dtype} values" if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"the network must return class scores (logits), not {found}. {fix}")
    if logits.shape in ((len(y),), (len(y), 1)):
        raise ValueError(
            "the network returns a single logit z per example, but two class scores (logits) are "
            f"needed: torch.nn.functional.pad(z.view(-1, 1), (1, 0)). {fix}"
        )
    if logits.ndim != 2 or len(logits) != len(y):
        raise ValueError(
            f"the network must return class scores (logits) of shape ({len(y)}, classes), but "
            f"returned shape {tuple(logits.shape)}. {fix}"
        )
    if (y >= logits.shape[1]).any():
        raise ValueError(
            f"labels must be class indices 0…{logits.shape[1] - 1}, as the network returns "
            f"{logits.shape[1]} class scores, but the highest is {int(y.max())}. "
            "Renumber the labels, or check the callback's target_key=."
        )
    if logits.isnan().any():
        raise ValueError(
            "the network returns NaN logits on unperturbed inputs. Check its weights (training "
            "may have diverged) and the callback's forward=."
        )


def check_clean_outputs(outputs: Tensor, specification: Specification) -> None:
    """Refuse outputs at the examples themselves that the specification cannot be about."""
    if isinstance(specification, KeepsLabel):
        check_logits(outputs, specification.classes_on(outputs.device))
        return
    if isinstance(specification, NeverClass):
        specification.among(outputs.shape[1])  # It refuses a class that the network lacks.
    specification.row_count(outputs.shape[1])  # It refuses another number of outputs.
    if outputs.isnan().any():
        raise ValueError("the network returns NaN on unperturbed inputs. Check its weights.")
