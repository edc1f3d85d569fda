"""Does vLLM compute the same thing as Transformers, and if not, where do they part?"""
