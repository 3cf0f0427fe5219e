"""The guard for a fastai `Learner`. Only `auto` builds it."""
