"""The finite scan, beside one plain read of the same bytes and the usual ways to check."""

from functools import partial

import torch

import surefoot
from benchmarks.timing import print_ratios, take_turns


def main() -> None:
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        values = torch.randn(200_000_000 // dtype.itemsize, dtype=dtype)
        rivals = {
            "one plain read": values.view(torch.float32).sum,  # the fastest way for torch to touch each byte
            "surefoot": partial(surefoot.all_finite, values),
            "isfinite().all()": lambda values=values: values.isfinite().all(),
        }
        print_ratios(f"200 MB of {dtype}", take_turns(rivals, rounds=15), against="one plain read")

    whole = torch.randn(200, 2**18, dtype=torch.float16)
    parts = list(whole.view(torch.float32))
    rivals = {
        "one plain read": whole.view(torch.float32).sum,
        "a plain read of each": lambda: [part.sum() for part in parts],
        "surefoot": partial(surefoot.all_finite, list(whole)),
    }
    print_ratios("200 tensors of 256K fp16 values", take_turns(rivals, rounds=50), against="one plain read")

    tensors = [torch.randn(256) for _ in range(2000)]
    rivals = {
        "a sum of each": lambda: [tensor.sum() for tensor in tensors],
        "surefoot": partial(surefoot.all_finite, tensors),
    }
    print_ratios("2,000 tensors of 256 values", take_turns(rivals, rounds=50), against="a sum of each")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
