import pytest

from monitorkit import MonitorOrchestrator
from monitorkit.hooks import HOOKS
from tests.support import reference
from tests.support.training import (
    ListLogger,
    Spy,
    Task,
    TwoOptimizers,
    batches,
    fit,
    gradients,
    loader,
    make_trainer,
    series,
)

PARAM = {"source": "param", "stats": "l2"}


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({}, [0, 9, 19]),
        ({"every": 5, "start": 6, "stop": 19}, [6, 9, 14]),
        ({"every": 2, "log_every": 8}, [0, 7, 15]),
    ],
)
def test_due_steps(fields, steps):
    assert list(fit({"m": PARAM | fields})["m/l2/total"]) == steps


@pytest.mark.parametrize(("task_class", "accumulate"), [(Task, 1), (Task, 3), (TwoOptimizers, 1)])
def test_rows_carry_the_step_of_self_log(task_class, accumulate):
    class Logs(task_class):
        def on_train_batch_end(self, *args):
            self.log("batch", 1.0)

        def on_train_epoch_end(self):
            self.log("train_epoch", 1.0)

        def on_validation_epoch_end(self):
            self.log("validation", 1.0)

    monitors = {
        "batch": PARAM | {"every": 2, "start": 1},
        "train_epoch": PARAM | {"hook": "on_train_epoch_end"},
        "validation": PARAM | {"hook": "on_validation_batch_end"},
    }
    logger = ListLogger()
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "num_sanity_val_steps": 1}
    fit(
        monitors,
        Logs(),
        batches(8),
        val=batches(3),
        logger=logger,
        log_every_n_steps=2,
        val_check_interval=4,
        **options,
    )
    for name in monitors:
        assert logger.steps_of(f"{name}/l2/total") == logger.steps_of(name) != []


def test_over_pools_the_elements_or_averages_the_readings():
    grad = {"source": "grad", "stats": "std"}
    monitors = {
        "epoch": grad | {"over": "epoch"},
        "run": grad | {"over": "run", "every": 2},
        "mean": grad | {"over": "epoch", "reduce": "mean"},
    }
    spy = Spy("on_before_optimizer_step", lambda task: list(gradients(task).values()))
    record = fit(monitors, data=batches(3), callbacks=[spy], max_epochs=2)

    def pooled(*steps):
        return reference.expect("std", *(grad for step in steps for grad in spy.seen[step]))

    def averaged(*steps):
        return pytest.approx(sum(reference.value("std", *spy.seen[step]) for step in steps) / len(steps))

    assert record["epoch/std/total"] == {2: pooled(0, 1, 2), 5: pooled(3, 4, 5)}
    assert record["run/std/total"] == {5: pooled(0, 1, 3, 5)}
    assert record["mean/std/total"] == {2: averaged(0, 1, 2), 5: averaged(3, 4, 5)}


def test_weights_can_be_read_at_every_hook(tmp_path):
    class Fails(Task):
        def on_train_start(self):
            raise KeyError

    orchestrator = MonitorOrchestrator({"m": PARAM | {"hook": list(HOOKS)}}, on_error="raise")
    logger, data = ListLogger(), loader(batches(2))
    trainer = make_trainer(orchestrator, logger=logger, num_sanity_val_steps=1)
    trainer.fit(Task(), data, data)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    trainer.test(Task(), data, ckpt_path=tmp_path / "saved.ckpt", verbose=False)
    trainer.predict(Task(), data)
    with pytest.raises(KeyError):
        make_trainer(orchestrator, logger=logger).fit(Fails(), data)
    assert {key for _, row in logger.rows for key in row} == {f"m.{hook}/l2/total" for hook in HOOKS}


def test_evaluation_on_its_own_counts_batches():
    orchestrator = MonitorOrchestrator({"m": PARAM | {"hook": "on_test_batch_end", "every": 3}})
    make_trainer(orchestrator).test(Task(), loader(batches(7)), verbose=False)
    assert list(series(orchestrator.run_dir)["m/l2/total"]) == [0, 2, 5]
