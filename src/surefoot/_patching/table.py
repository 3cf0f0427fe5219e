"""Every attribute that surefoot replaces for the whole process. `docs/patches.md` says why, and a test compares them.

Each group maps "module:attribute" to the name of its job. The code that needs a group supplies a handler for each job.
"""

_LOADER = "torch.utils.data.dataloader"

PATCHES = {
    "guard": {
        "torch.autograd:backward": "backward",
        "torch.nn.utils.clip_grad:_get_total_norm": "total_norm",
        "torch.nn.utils.clip_grad:_clip_grads_with_norm_": "clip",
        "torch.nn.utils:get_total_norm": "total_norm",
        "torch.nn.utils:clip_grads_with_norm_": "clip",
        "torch.amp:GradScaler.scale": "scale",
        "torch.amp:GradScaler.step": "scaler_step",
        "torch.amp:GradScaler.update": "scaler_update",
        "torch.optim.lr_scheduler:LRScheduler.step": "scheduler_step",
        "torch:cuda.CUDAGraph.replay": "launch_graph",
    },
    "recording": {
        "torch.nn:Module.__call__": "module_call",
        "torch._dynamo.variables.nn_module:unpatched_nn_module_call": "trusted_module_call",
        "torch._dynamo.eval_frame:_maybe_set_eval_frame": "compiler_switch",
        "torch.autograd.function:Function.apply": "function_apply",
        "torch.autograd.function:_SingleLevelFunction.apply": "function_apply",
        "torch._functorch.apis:vmap_impl": "opaque",
        "torch._functorch.eager_transforms:grad_and_value_impl": "opaque",
        "torch.overrides:has_torch_function": "unrecorded_operator",
        "torch:Tensor.backward": "unrecorded",
        "torch.utils:swap_tensors": "swap",
        f"{_LOADER}:DataLoader.__iter__": "before_step",
        f"{_LOADER}:_BaseDataLoaderIter.__next__": "before_step",
        "torch.optim:Optimizer.zero_grad": "before_step",
        "torch.nn:Module.zero_grad": "before_step",
        "torch:_C._nn.binary_cross_entropy": "binary_cross_entropy",
        "torch:multinomial": "multinomial",
        "torch:Tensor.multinomial": "multinomial",
        "torch.distributions:Distribution.__init__": "distribution",
        "torch.distributions:Distribution._validate_sample": "sample",
    },
    "replay": {
        "torch:cuda.CUDAGraph.replay": "launch_graph",
    },
    "rows": {
        f"{_LOADER}:_BaseDataLoaderIter._next_index": "next_index",
        f"{_LOADER}:_SingleProcessDataLoaderIter._next_data": "next_in_process",
        f"{_LOADER}:_MultiProcessingDataLoaderIter._next_data": "next_from_worker",
    },
    "rollback": {
        "torch.optim.swa_utils:AveragedModel.update_parameters": "average_model",
        "timm.utils.model_ema:ModelEma.update": "average_model",
        "timm.utils.model_ema:ModelEmaV2.update": "average_model",
        "timm.utils.model_ema:ModelEmaV3.update": "average_model",
        "diffusers.training_utils:EMAModel.step": "average_parameters",
    },
    "auto": {
        "sys:excepthook": "excepthook",
        "torch:optim.Optimizer.__init__": "optimizer_built",
        "torch:optim.Optimizer.__setstate__": "optimizer_built",
        "torch:utils.data.DataLoader.__init__": "loader_built",
        "lightning.pytorch.trainer.trainer:Trainer.fit": "lightning",
        "pytorch_lightning.trainer.trainer:Trainer.fit": "lightning",
        "transformers.trainer:Trainer.train": "huggingface",
    },
    "discovery": {
        "torch:Tensor.backward": "backward",
        "torch.autograd:backward": "backward",
        "torch.nn.parallel:DistributedDataParallel.__init__": "ddp_built",
        "torch.distributed.algorithms.join:Join.__init__": "join_built",
    },
    "run": {
        "sys:exit": "exit",
    },
}
