"""What a worker does with a message: claims, attempts, leases, outages and recovery."""
