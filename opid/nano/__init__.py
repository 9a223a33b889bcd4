"""The bundled model: about a million parameters, one token a word, warm-started on imperfect scripted play."""
