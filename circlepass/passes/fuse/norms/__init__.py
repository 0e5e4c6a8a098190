"""LayerNorm, RMSNorm, instance norm and rotary embeddings."""
