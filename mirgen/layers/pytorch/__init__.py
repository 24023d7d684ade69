"""The modules that `mirgen.layers.transformers` puts into a model."""
