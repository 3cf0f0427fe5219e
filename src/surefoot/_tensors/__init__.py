"""Reading tensors: walking containers, the finite scan and summaries."""
