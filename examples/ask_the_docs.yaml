models:
  - model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    served-model-name: chat
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: reranker
