"""From a request to the prompt and media that vLLM takes."""
