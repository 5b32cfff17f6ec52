"""The typed values that pass between the driver, a worker and a trial. Imports no torch, polars or Ray."""
