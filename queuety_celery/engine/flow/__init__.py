"""What happens next in a run: advancing, fan-outs, waits, children and compensation."""
