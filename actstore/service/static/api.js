import { card, element, get, note, python, quoted, table } from "./parts.js";

function kindOf(schema) {
  const own = schema.anyOf?.[0] ?? schema;
  return own.enum?.join(" | ") ?? own.type ?? "";
}

function bodyFields(body) {
  const { properties = {}, required = [] } = body?.content["application/json"]?.schema ?? {};
  return Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name), description: schema.description }));
}

function fieldTable(heading, fields) {
  const rows = fields.map((own) => [element("code", {}, own.name + (own.required ? " *" : "")), kindOf(own.schema), own.description?.replaceAll("`", "") ?? ""]);
  return rows.length ? table([heading, "Type", "Meaning"], rows) : null;
}

export async function apiView({ models }) {
  const specification = await get("openapi.json");
  const routes = Object.entries(specification.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, { description, parameters = [], requestBody }]) => {
      const listed = [fieldTable("Parameter", parameters), fieldTable("Field of the JSON body", bodyFields(requestBody))];
      return card(element("code", {}, `${method.toUpperCase()} ${path}`), element("p", {}, description.replaceAll("`", "")), ...listed);
    }));
  const [model, own] = Object.entries(models).find(([, { complete }]) => complete) ?? [];
  const route = model ? `v1/slice?${new URLSearchParams({ model, component: Object.keys(own.components)[0], limit: 100 })}` : "v1/catalogue";
  const headers = sessionStorage.getItem("token") ? ', headers={"Authorization": "Bearer " + os.environ["ACTSTORE_TOKEN"]}' : "";
  const reply = `reply = urlopen(Request(${quoted(new URL(route, location).href)}${headers})).read()`;
  return [
    card("Routes", element("p", {}, specification.info.summary.replaceAll("`", "")), note(element("a", { href: "openapi.json" }, "The OpenAPI specification"), ". * marks what is required.")),
    ...routes,
    python(`import io, os\nfrom urllib.request import Request, urlopen\nimport numpy as np\n\n${reply}${model ? "\nx = np.load(io.BytesIO(reply))" : ""}`),
  ];
}
