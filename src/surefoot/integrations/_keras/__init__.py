"""The guard for Keras 3 on its torch backend. Only `auto` builds it."""
