"""Reading tensors: walking containers, the finite scan, random state, ranks, and all private torch API."""
