clouds:
  ibmcloud:
    auth:
      userName: your-user-name
      apiKey: your-api-key
