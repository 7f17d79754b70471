"""Naming a package of models spares SGLang the import of all its own."""
