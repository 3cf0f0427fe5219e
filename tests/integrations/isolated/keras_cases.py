"""Keras on its torch backend under `auto`. States are compared bit for bit."""

import copy
import gc
import inspect
import pickle
import weakref
import zipfile

import keras
import numpy as np
import pytest
import torch
from keras import layers

import surefoot

BAD_ROW, SIZE = 37, 16


def make_data(bad=(), count=96):
    x = np.random.default_rng(0).normal(size=(count, 4)).astype("float32")
    y = x.sum(1, keepdims=True)
    x[list(bad), 1] = np.nan
    return x, y


def in_batches(x, y, *, without_rows=(), without_batches=()):
    parts = [[row for row in range(at, at + SIZE) if row not in without_rows] for at in range(0, len(x), SIZE)]
    batches = [(torch.tensor(x[rows]), torch.tensor(y[rows])) for rows in parts]
    batches = [batch for number, batch in enumerate(batches) if number not in without_batches]
    return torch.utils.data.DataLoader(batches, batch_size=None, generator=torch.Generator())


class Noise(layers.Layer):
    """Draws from the global seed generator."""

    def call(self, x, training=False):
        return x + 0.01 * keras.random.normal(x.shape) if training else x


def make_model(kind=keras.Model, optimizer=None, extra=(), policy="float32", **settings):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    x = inputs = keras.Input((4,))
    for layer in (
        *(make() for make in extra),
        layers.Dense(8, activity_regularizer=keras.regularizers.L2(1e-3)),
        layers.BatchNormalization(),
        layers.Dropout(0.1),
        layers.Dropout(0.1, seed=1),
        layers.Dense(1),
    ):
        x = layer(x)
    model = kind(inputs, x)
    keras.config.set_dtype_policy("float32")
    model.compile(optimizer() if optimizer else keras.optimizers.Adam(0.01), "mse", metrics=["mae"], **settings)
    return model


def state_of(model):
    variables = [*model.variables, *model.optimizer.variables]
    return [variable.numpy().tobytes() for variable in variables], torch.get_rng_state().tolist()


def is_clean(model):
    return all(np.isfinite(each.numpy()).all() for each in [*model.variables, *model.optimizer.variables])


class Logs(keras.callbacks.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(dict(logs))


def fit(model, *data, epochs=2, callbacks=(), **settings):
    """Return the history, and what a callback was given after each batch."""
    logs = Logs()
    settings = {"batch_size": SIZE} | settings if len(data) == 2 else {"shuffle": False} | settings
    history = model.fit(*data, epochs=epochs, verbose=0, callbacks=[logs, *callbacks], **settings)
    return history.history, logs.seen


def incidents_of(session):
    return [each for log in session.summary.runs() for each in log.incidents if each.action != "record"]


def actions(session):
    return [(incident.step, incident.action) for incident in incidents_of(session)]


class CustomStep(keras.Model):
    """As in Keras's guide."""

    def gradients(self, loss):
        loss.backward()
        return [weight.value.grad for weight in self.trainable_weights]

    def train_step(self, data):
        x, y = data[:2]
        self.zero_grad()
        y_pred = self(x, training=True)
        loss = self.compute_loss(y=y, y_pred=y_pred)
        gradients = self.gradients(loss)
        with torch.no_grad():
            self.optimizer.apply(gradients, self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*[loss] if metric.name == "loss" else (y, y_pred))
        return self.get_metrics_result()


class HalvedGradients(CustomStep):
    def gradients(self, loss):
        return [gradient / 2 for gradient in super().gradients(loss)]


class WithoutBackward(CustomStep):
    def gradients(self, loss):
        return torch.autograd.grad(loss, [weight.value for weight in self.trainable_weights])


def scaled(scale=64.0):
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01), scale, dynamic_growth_steps=5)


SET_UPS = {
    "clipped-by-value": {"optimizer": lambda: keras.optimizers.RMSprop(clipvalue=0.1), "policy": "mixed_bfloat16"},
    "accumulated": {"optimizer": lambda: keras.optimizers.AdamW(0.01, gradient_accumulation_steps=4)},
    "scheduled": {
        "optimizer": lambda: keras.optimizers.Lamb(keras.optimizers.schedules.CosineDecay(0.01, 20), use_ema=True)
    },
    "fp16": {"policy": "mixed_float16", "optimizer": scaled},
    "several-steps": {"steps_per_execution": 3, "extra": [Noise]},
    "custom": {"kind": CustomStep},
    "custom-gradients": {"kind": HalvedGradients},
    "custom-autograd": {"kind": WithoutBackward},
}


@pytest.mark.parametrize("set_up", SET_UPS.values(), ids=SET_UPS)
def test_a_healthy_run_equals_the_unguarded_run(set_up, caplog):
    def train():
        model = make_model(**set_up)
        results = [fit(model, *make_data(), validation_split=1 / 6), model.train_on_batch(*make_data())]
        model.layers[-1].trainable = False
        model.compile("sgd", "mse")
        return results, fit(model, *make_data(), epochs=1), state_of(model)

    expected = train()
    with surefoot.auto(directory=None) as session:
        assert train() == expected
    assert [log.counts["steps"] for log in session.summary.runs()] == [11, 6]
    assert not incidents_of(session)
    assert not [record for record in caplog.records if record.name == "surefoot"]


@pytest.mark.parametrize("name", ["accumulated", "custom-autograd"])
def test_after_a_skip_the_run_equals_one_that_never_saw_that_batch(name):
    set_up = SET_UPS[name]
    expected = fit(clean := make_model(**set_up), in_batches(*make_data(), without_batches=[2])), state_of(clean)
    with surefoot.auto(directory=None, drop_samples=False, replays=0) as session:
        history, seen = fit(model := make_model(**set_up), in_batches(*make_data([BAD_ROW])))
    assert actions(session) == [(2, "skip"), (8, "skip")]
    assert (history, state_of(model)) == (expected[0][0], expected[1])
    assert seen[2] == seen[1]


@pytest.mark.parametrize("name", ["several-steps", "custom"])
def test_after_a_drop_the_run_equals_one_without_that_row(name):
    set_up = SET_UPS[name]
    expected = fit(clean := make_model(**set_up), in_batches(*make_data(), without_rows=[BAD_ROW])), state_of(clean)
    with surefoot.auto(directory=None) as session:
        results = fit(model := make_model(**set_up), in_batches(*make_data([BAD_ROW])))
    assert actions(session) == [(2, "drop"), (8, "drop")]
    assert state_of(model) == expected[1]
    assert results == expected[0] or (name == "custom" and np.isfinite(list(results[0].values())).all())


def test_gradients_that_the_step_has_edited_are_not_made_again():
    clean = make_model(HalvedGradients)
    fit(clean, in_batches(*make_data(), without_batches=[2]), epochs=1)
    fit(clean, in_batches(*make_data(), without_rows=[BAD_ROW]), epochs=1)
    expected = state_of(clean)
    with surefoot.auto(directory=None) as session:
        fit(model := make_model(HalvedGradients), in_batches(*make_data([BAD_ROW])))
    assert actions(session) == [(2, "skip"), (8, "drop")]
    assert state_of(model) == expected


class Log(layers.Layer):
    def call(self, x):
        return keras.ops.log(x + 10)


def test_the_line_the_layer_and_the_row_are_named_in_shuffled_data():
    x, y = make_data()
    x[BAD_ROW, 0] = -11
    with surefoot.auto() as session:
        fit(make_model(extra=[Log]), x, y, epochs=1)
    line = inspect.getsourcelines(Log.call)[1] + 1
    assert [incident.diagnosis.dataset_indices for incident in incidents_of(session)] == [[BAD_ROW]]
    first = surefoot.load_incidents("incidents")[0].diagnosis
    assert (first.op, first.module) == ("log", "log")
    assert f"keras_cases.py:{line}" in str(first)
    assert first.library is None
    assert "guarded Functional (Adam) for 6 steps" in str(session)


def test_an_infinite_gradient_that_the_optimizer_clips_is_applied():
    class Root(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=(), initializer="zeros")

        def call(self, x):
            return x + keras.ops.sqrt(self.gain * 1.0) * 0.1

    set_up = {"extra": [Root], "optimizer": lambda: keras.optimizers.SGD(0.0, clipvalue=1.0)}
    expected = fit(clean := make_model(**set_up), *make_data(), epochs=1), state_of(clean)
    assert is_clean(clean)
    with surefoot.auto(directory=None):
        assert (fit(model := make_model(**set_up), *make_data(), epochs=1), state_of(model)) == expected


def test_terminate_on_nan_waits_until_the_run_is_lost():
    with surefoot.auto(directory=None, drop_samples=False, replays=0) as session:
        terminate = keras.callbacks.TerminateOnNaN()
        history, seen = fit(make_model(), in_batches(*make_data([0, BAD_ROW])), callbacks=[terminate], epochs=1)
        assert len(seen) == 6
        assert np.isfinite(history["loss"]).all()
        history, seen = fit(model := make_model(), *make_data(range(96)), callbacks=[terminate], epochs=20)
    assert session.summary.runs()[1].is_lost
    assert len(history["loss"]) < 20
    assert np.isnan(history["loss"]).all()
    assert is_clean(model)


def test_a_loop_around_train_on_batch_is_one_run():
    with surefoot.auto(directory=None) as session:
        model, batches = make_model(), list(in_batches(*make_data([BAD_ROW, 64])))
        batches[4] = [part[:1] for part in batches[4]]
        losses = [model.train_on_batch(*batch) for batch in batches]
    assert actions(session) == [(2, "drop"), (4, "skip")]
    assert [bool(np.isfinite(each).all()) for each in losses] == [True] * 4 + [False, True]
    assert is_clean(model)


def test_a_rollback_restores_the_optimizer_and_warms_the_learning_rate_up_again():
    class Ruin(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 5:
                self.model.optimizer.variables[-1].assign([np.nan])

    class Recording(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            rates.append(float(keras.ops.convert_to_tensor(learning_rate)))
            super().update_step(gradient, variable, learning_rate)

    rates, options = [], {"on_fault": "rollback", "snapshot_every": 6, "rewarm_steps": 4}
    with surefoot.auto(directory=None, **options) as session:
        model = make_model(optimizer=lambda: Recording(0.01, momentum=0.9))
        fit(model, *make_data(), epochs=6, callbacks=[Ruin()])
    (incident,) = incidents_of(session)
    assert (incident.step, incident.action) == (30, "rollback")
    assert is_clean(model)
    assert model.optimizer.iterations.numpy() == incident.restored_step + 5
    assert (min(rates), rates[-1]) == pytest.approx((0.0025, 0.01))
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.01)


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.critic = keras.Sequential(
            [keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)]
        )
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.seeds, self.tracker, self.built = keras.random.SeedGenerator(1), keras.metrics.Mean(name="d_loss"), True

    def compile(self):
        super().compile()
        self.d_optimizer, self.g_optimizer = keras.optimizers.Adam(), keras.optimizers.Adam()

    def update(self, optimizer, network, loss):
        self.zero_grad()
        loss.backward()
        with torch.no_grad():
            optimizer.apply([weight.value.grad for weight in network.trainable_weights], network.trainable_weights)

    def train_step(self, data):
        def fake():
            return self.generator(keras.random.normal((len(data[0]), 2), seed=self.seeds))

        softplus = keras.ops.softplus
        loss = softplus(-self.critic(data[0], training=True)).mean() + softplus(self.critic(fake())).mean()
        self.update(self.d_optimizer, self.critic, loss)
        self.update(self.g_optimizer, self.generator, softplus(-self.critic(fake())).mean())
        self.tracker.update_state(loss)
        return {"d_loss": self.tracker.result()}


def test_a_gan_with_two_optimizers_is_one_run():
    def train(batches):
        keras.utils.set_random_seed(0)
        (model := GAN()).compile()
        return fit(model, batches)[0], state_of(model)

    expected = train(in_batches(*make_data(), without_batches=[2]))
    with surefoot.auto(directory=None, drop_samples=False, replays=0) as session:
        assert train(in_batches(*make_data([BAD_ROW]))) == expected
    assert actions(session) == [(2, "skip"), (8, "skip")]
    with surefoot.auto(directory=None) as session:
        history, (variables, _) = train(in_batches(*make_data([BAD_ROW], count=48)))
    assert np.isfinite(history["d_loss"]).all()
    assert all(np.isfinite(np.frombuffer(each, "float32")).all() for each in variables)
    assert len(incidents_of(session)) == 2


def test_a_long_classification_and_a_model_that_shares_its_layers_get_no_warning(caplog):
    keras.utils.set_random_seed(0)
    x, y = make_data(count=384)
    body = [layers.Dense(16, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    with surefoot.auto(directory=None) as session:
        first = keras.Sequential([keras.Input((4,)), *body, layers.Dense(2, "softmax")])
        first.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "sparse_categorical_crossentropy")
        first.predict(x, verbose=0)
        fit(first, x, (y > 0).astype("int64"), epochs=3, validation_split=0.25)
        second = keras.Sequential([keras.Input((4,)), *body, layers.Dense(1, "sigmoid")])
        second.compile("adam", "binary_crossentropy", metrics=["accuracy", "auc"])
        fit(second, x, (y > 0).astype("float32"), epochs=1, validation_split=0.25)
        second.train_on_batch(x, (y > 0).astype("float32"))
        second.evaluate(x, (y > 0).astype("float32"), verbose=0)
    assert [log.counts["steps"] for log in session.summary.runs()] == [54, 19]
    assert not [record.message for record in caplog.records if record.name == "surefoot"]


def test_a_saved_or_pickled_model_has_nothing_of_surefoot_and_a_freed_one_frees_its_guard():
    with surefoot.auto(directory=None, replays=0) as session:
        model = make_model()
        fit(model, *make_data(), callbacks=[keras.callbacks.ModelCheckpoint("during.keras")])
        model.save("after.keras")
        for name in "during.keras", "after.keras":
            with zipfile.ZipFile(name) as archive:
                assert not any(b"surefoot" in archive.read(part) for part in archive.namelist())
        assert b"surefoot" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
        reference = weakref.ref(model)
        del model
        fit(twin, *make_data([BAD_ROW]), epochs=1)
        gc.collect()
        assert reference() is None
        assert is_clean(twin)
        assert len(session.guards) == 1
    assert not session.guards
    fit(twin, *make_data([BAD_ROW]))
    assert not is_clean(twin)


def test_a_compiled_step_is_refused_at_once_and_left_running(caplog):
    model = make_model(jit_compile=True)
    with surefoot.auto(directory=None) as session, torch.compiler.set_stance("force_eager"):
        told = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: said.append(caplog.text))
        said = []
        fit(model, *make_data(), callbacks=[told])
    assert len(said) == 12
    assert "Functional is not guarded: with jit_compile=True" in said[0]
    assert not session.summary.runs()


def test_another_backend_is_refused_before_training(caplog):
    """No other backend is installed, so only the name is changed, and only where surefoot reads it."""
    model = make_model()
    with surefoot.auto(directory=None) as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr(keras.config, "backend", lambda: "jax")
        assert len(fit(model, *make_data(), epochs=1)[1]) == 6
    assert "Functional is not guarded: Keras is on its jax backend" in caplog.text
    assert not session.summary.runs()


def test_a_stateful_rnn_carries_no_nan_into_the_next_batch():
    def train(batches):
        keras.utils.set_random_seed(0)
        rnn = layers.GRU(2, stateful=True)
        model = keras.Sequential([keras.Input(batch_shape=(SIZE, 4)), layers.Reshape((2, 2)), rnn, layers.Dense(1)])
        model.compile("sgd", "mse")
        return fit(model, batches, epochs=1)[0], state_of(model)

    expected = train(in_batches(*make_data(), without_batches=[2]))
    with surefoot.auto(directory=None, replays=1) as session:
        assert train(in_batches(*make_data([BAD_ROW]))) == expected
    assert actions(session) == [(2, "skip")]
