"""The only part of aowkit that imports torch: what the top-level scripts build their models and training on."""
