"""The bundled configs. `opid train NAME` finds NAME.yaml here."""
