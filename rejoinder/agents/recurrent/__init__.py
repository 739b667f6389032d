"""Our own word-level networks: HRED, Seq2Seq, the conditional NCM, and the classifiers."""
