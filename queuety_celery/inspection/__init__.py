"""Reading and explaining runs. The command line, the dashboard and the metrics read nothing else.

They start from ``inspector.Inspector``. Users reach this layer through the methods of ``Queuety``.
"""
