import math

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

documents = ["Paris is the capital of France.", "Cats sleep for most of the day.", "Grüße aus 東京 🙂"]
embeddings = OpenAIEmbeddings()
store = InMemoryVectorStore.from_texts(documents, embeddings)
assert store.similarity_search("Which animal naps a lot?", k=1)[0].page_content == documents[1]

# Without this check LangChain sends text, and with it token ids.
from_text = OpenAIEmbeddings(model="embedding", check_embedding_ctx_length=False).embed_documents(documents)
for ours, theirs in zip(embeddings.embed_documents(documents), from_text, strict=True):
    assert math.dist(ours, theirs) < 1e-5
assert len(embeddings.embed_query("")) == 384
