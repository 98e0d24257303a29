import { card, element, get, note, python, quoted, table } from "./parts.js";

function kindOf(schema) {
  const own = schema.anyOf?.[0] ?? schema;
  return own.enum?.join(" | ") ?? own.type ?? "";
}

export async function apiView({ models }) {
  const specification = await get("openapi.json");
  const routes = Object.entries(specification.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, { description, parameters = [] }]) => {
      const rows = parameters.map((own) => [element("code", {}, own.name + (own.required ? " *" : "")), kindOf(own.schema), own.description ?? ""]);
      const listed = rows.length ? table(["Parameter", "Type", "Meaning"], rows) : null;
      return card(element("code", {}, `${method.toUpperCase()} ${path}`), element("p", {}, description.replaceAll("`", "")), listed);
    }));
  const slice = new URL(`v1/slice?${new URLSearchParams({ model: Object.keys(models)[0] ?? "", limit: 100 })}`, location).href;
  return [
    card("Routes", element("p", {}, specification.info.summary.replaceAll("`", "")), note(element("a", { href: "openapi.json" }, "The OpenAPI specification"))),
    ...routes,
    python(`import io, urllib.request\nimport numpy as np\n\nx = np.load(io.BytesIO(urllib.request.urlopen(${quoted(slice)}).read()))`),
  ];
}
