"""What our modules and callbacks share of Lightning: batches, shards and checkpoints."""
