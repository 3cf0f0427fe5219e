"""The contract's training run in Keras."""

from typing import ClassVar

import keras
import torch

from tests.integrations.isolated.under_auto import UnderAuto


class KerasRun(UnderAuto):
    #: Keras accumulates in its optimizer, so there a bad batch costs no other.
    settings: ClassVar = ("fp16",)

    @property
    def optimizer(self):
        return [variable.value for variable in self.wrapper.optimizer.variables]

    def fit(self, batches):
        run = self

        class Wrapper(keras.Model):
            def __init__(self):
                super().__init__()
                self.inner, self.built = keras.layers.TorchModuleWrapper(run.model), True

            def call(self, batch):
                return run.loss(self.inner.module, batch)

            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                return y_pred

        class AdamW(keras.optimizers.AdamW):
            def apply(self, grads, trainable_variables=None):
                super().apply(grads, trainable_variables)
                run.updated()

        optimizer = AdamW(0.01, epsilon=1e-8, global_clipnorm=self.clip)
        if self.precision:
            self.scaler = optimizer = keras.optimizers.LossScaleOptimizer(optimizer, self.scale, 3)
            vars(optimizer)["get_scale"] = lambda: optimizer.dynamic_scale.numpy()
        self.wrapper = Wrapper()
        self.wrapper.compile(optimizer)
        items = [(batch,) for batch in batches]
        after_update = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: self.after_update(self))
        loader = torch.utils.data.DataLoader(items, batch_size=None, generator=torch.Generator())
        self.wrapper.fit(loader, shuffle=False, verbose=0, callbacks=[after_update])


ENTRY_POINTS = {"keras": KerasRun}
