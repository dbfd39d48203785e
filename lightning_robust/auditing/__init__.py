"""The audit of a table or of embeddings."""
