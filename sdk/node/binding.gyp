{"targets": [{"target_name": "record", "sources": ["record.c"]}]}
