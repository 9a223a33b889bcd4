"""The bundled environments, installed as `opid_envs`. Each is a plug-in, written as a user would write one."""
