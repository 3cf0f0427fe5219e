"""What a step's inputs show by themselves, where the step may not run again."""

from typing import Any

from torch import Tensor

from surefoot._diagnosis.hints import input_phrase
from surefoot._records import Diagnosis, Hint
from surefoot._records.explanation import as_sentence
from surefoot._records.input_names import input_name, public_path
from surefoot._tensors.scan import has_nan
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import parse_batch


def nan_in_inputs(inputs: Any) -> Diagnosis | None:
    """Return the first input that holds NaN, with its samples if all inputs agree on the batch size."""
    tensors = {path: leaf for path, leaf in parse_batch(inputs).leaves() if isinstance(leaf, Tensor) and leaf.dim()}
    for path, tensor in tensors.items():
        if has_nan(tensor):
            rows = tensor.isnan().reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
            is_stacked = len(tensors) > 1 and all(len(other) == len(tensor) for other in tensors.values())
            name = input_name(inputs, path)
            return Diagnosis(
                phase="input",
                path=public_path(inputs, path),
                samples=rows if is_stacked else None,
                batch_size=len(tensor) if is_stacked else None,
                hint=Hint(
                    f"{as_sentence(input_phrase(path, name))} holds NaN.",
                    "The step was not replayed, so something else may fail too.",
                ),
                tensors=(summarize(name, tensor),),
            )
    return None
