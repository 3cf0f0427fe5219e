"""A stand-in "cuda" device for a CPU-only build of torch. `TEST_DEVICE=standin pytest` loads it.

Real: tensors on cuda:0 and cuda:1, CUDA's autocast lists, GradScaler, fused optimizers, autograd's device threads.
Modelled: device mismatches, syncs, kernel counts, memory and its limit, pinned memory, generators, graph capture,
assertions that end the context, and the reseeding of cuDNN's RNN dropout.
Absent: CUDA's numerics and speed, streams that overlap, sparse tensors, cuDNN, NCCL, Triton, Inductor, the profiler.
"""

from tests.standin.library import load

library = load()

from tests.standin.cuda import install  # noqa: E402

state = install(library)
