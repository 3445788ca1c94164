"""The chaos workload on real clusters, through failovers: ``make cluster``."""
