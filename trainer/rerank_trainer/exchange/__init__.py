"""Export to the OpenSearch LTR plugin. Importers live with the server, which loads them too."""
