"""Models that read a text whole: embeddings, rerankers and classifiers."""
