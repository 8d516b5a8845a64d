uri: ${oc.env:MLFLOW_TRACKING_URI,"http://127.0.0.1:5000"}  # the MLflow server: MLFLOW_TRACKING_URI, or else one on this machine
