uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
