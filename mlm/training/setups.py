"""Which kind of set-up a config needs."""

from mlm.config import Config, is_task
from mlm.distillation.teacher import Teacher
from mlm.training.experiment import Setup
from mlm.training.taught_task import TaughtTaskSetup
from mlm.training.tuning import TaskSetup


def setup_for(config: Config) -> type[Setup]:
    if not is_task(config):
        return Setup
    return TaughtTaskSetup if config.teacher else TaskSetup


def set_up(config: Config) -> Setup:
    """Also for a config that leaves its objective to its teacher."""
    teacher = Teacher.of(config)
    return setup_for(teacher.config if teacher else config).of(config, teacher=teacher)
