"""Pretrain, adapt and ship text encoders with JAX and Flax."""
