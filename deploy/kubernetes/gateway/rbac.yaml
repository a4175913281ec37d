# The agents add the pods' attributes, so the gateway has no rights in the API.
apiVersion: v1
kind: ServiceAccount
metadata: {name: profcol-gateway}
automountServiceAccountToken: false
