"""Reading and explaining runs. The command line, the dashboard and the metrics read nothing else."""
