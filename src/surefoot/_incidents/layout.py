"""The files in an incident's folder. Only the record is always there."""

RECORD = "incident.json"
SETUP = "setup.safetensors"
BATCH = "batch.safetensors"
WEIGHTS = "weights.safetensors"
OPTIMIZERS = "optimizers.safetensors"

#: Starts the name of a folder that is being written or deleted, which readers pass over.
PARTIAL = ".partial-"
